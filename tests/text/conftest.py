from tests.engine.conftest import one_size_of_chunk  # noqa: F401
