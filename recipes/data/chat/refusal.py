"""Why a row cannot be trained on, and the way out."""

OTHER_TEMPLATE = (
    "Use a template that can: data.chat_template=chatml has tools and reasoning, and the key also takes another "
    "model's name or a Jinja file"
)
MEND = "Mend or remove the row"


class Refused(Exception):
    def __init__(self, problem: str, way_out: str = MEND) -> None:
        super().__init__(f"{problem}. {way_out}.")
        self.problem = problem


def ignoring(field: str) -> str:
    """The way out for a field that may have nothing to do with the conversation."""
    return f"If the field is no part of the conversation, set 'data.ignore_fields=[{field}]'"
