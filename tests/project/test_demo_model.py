import jaxslide
from jaxslide.checkpoints.sources import DEMO
from jaxslide.cli.main import main
from jaxslide.core.config import LOCAL


def test_the_command_line_uses_it_by_default_and_says_so(capsys):
    assert main(["generate", "Tell me a story about Mira.", "--seed=0"]) == 0
    out, err = capsys.readouterr()
    assert out.endswith('"My name is Mira."\n') and out.count("Mira") == 1
    assert "demo" in err and "not Gemma" in err
    assert sum(path.stat().st_size for path in DEMO.rglob("*") if path.is_file()) < 3e6


def test_only_the_global_layers_recall_the_name():
    model, tokenizer = jaxslide.load("demo", dtype="float32"), jaxslide.load_tokenizer("demo")
    names = ["Zelda", "Theo", "Kwame", "Ingrid"]
    prompts = [[{"role": "user", "content": f"Write a story about {name}."}] for name in names]
    options = {"sampler": model.sampler, "max_new_tokens": 512}  # as the command line has
    stories = [jaxslide.complete(model, tokenizer, [each], **options)[0] for each in prompts]
    local_reach = model.config.layer_types.count(LOCAL) * model.config.sliding_window
    for name, story in zip(names, stories, strict=True):
        assert story.endswith(f'"My name is {name}."')
        assert len(tokenizer.encode(story[: story.index(name)])) > local_reach
