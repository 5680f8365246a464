from tests.torch.progress.conftest import _each_progress_is_a_new_start, _own_randomness  # noqa: F401
