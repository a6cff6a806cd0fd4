class StokerError(Exception):
    """A fault in what the user gave us. Its message is one line that names the cause."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
