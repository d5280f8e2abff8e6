from jaxslide.cli.main import main

raise SystemExit(main())
