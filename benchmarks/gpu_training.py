"""Time a training step of two torchvision models on a GPU, with and without `enable`."""

from contextlib import nullcontext

import convlib.torch

from .gpu_filters import time_call

MODELS = ("resnet50", "convnext_tiny")
_BATCH = 64


def main() -> None:
    import torch
    import torchvision

    print(
        "| Model | Precision | cuDNN, ms | convlib, ms | Ratio |\n"
        "| --- | --- | ---: | ---: | ---: |"
    )
    torch.backends.cudnn.benchmark = True
    x = torch.randn(_BATCH, 3, 224, 224, device="cuda")
    labels = torch.randint(1000, (_BATCH,), device="cuda")
    for name in MODELS:
        model = torchvision.models.get_model(name).cuda()
        for mode in ("float32", "tf32", "float16"):
            torch.backends.cudnn.allow_tf32 = mode == "tf32"

            def run_step(model=model, mode=mode):
                model.zero_grad()
                with torch.autocast("cuda", torch.float16, enabled=mode == "float16"):
                    loss = torch.nn.functional.cross_entropy(model(x), labels)
                loss.backward()

            seconds = []
            for is_enabled in (False, True):
                precision = "tf32" if mode == "tf32" else "auto"
                with (
                    convlib.torch.enable(precision, devices="cuda") if is_enabled else nullcontext()
                ):
                    seconds.append(time_call(run_step, torch.cuda.synchronize))
            times = " | ".join(f"{1e3 * each:.1f}" for each in seconds)
            print(f"| {name} | {mode} | {times} | {seconds[0] / seconds[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
