def pytest_collectstart(collector: object) -> None:
    """nbval compares each output's text. Its HTML repeats that text or a picture, and may not be stored."""
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html",)
