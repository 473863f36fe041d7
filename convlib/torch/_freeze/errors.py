"""The exception for a model that cannot be frozen."""

_ALTERNATIVES = (
    "Freeze the submodules that map tensors to tensors instead, such as an encoder or a backbone: "
    "model.encoder = convlib.torch.freeze(model.encoder, example). Or call convlib.torch.enable(), "
    "which runs any model's convolutions on convlib without capturing it."
)


class FreezeError(RuntimeError):
    """A model cannot be captured, or its graph does not give the eager model's results."""


def make_freeze_error(cause: str) -> FreezeError:
    return FreezeError(f"cannot freeze this model: {cause}\n{_ALTERNATIVES}")
