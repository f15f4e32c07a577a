"""The extraction errors that `error_policy` treats specially."""

from cj_lightning.utilities.exceptions import AmbiguousInputError, InputError


class LabelMismatchError(InputError):
    """The labels or ids do not belong to the predictions, in this batch or any other."""


class LogitsNotFoundError(AmbiguousInputError):
    """The step has no unique logits. `module_name` is that of a module whose output fits the labels."""

    def __init__(self, problem: str, module_name: str | None = None) -> None:
        option = f'Name their module, as in LabelNoiseMonitor(logits="{module_name}"), or r' if module_name else "R"
        advice = f'{option}eturn {{"loss": loss, "logits": logits}} from the step.'
        super().__init__(f"{problem} {advice}", parameter="logits")


class EmptyStepError(LogitsNotFoundError):
    """The step skipped its batch."""
