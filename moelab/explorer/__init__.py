"""The explorer's answers and its page. It needs neither Jupyter nor matplotlib."""
