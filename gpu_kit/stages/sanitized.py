"""A few checks that reach a Llama's kernels, and are small enough to run under compute-sanitizer."""

from gpu_kit.contents import Contents, checked_model
from gpu_kit.results import check
from gpu_kit.stages import answers, self_checks


def run(contents: Contents) -> None:
    for quantization in contents.plan.sanitized_formats:
        # Without graphs, an error names its own launch.
        group = answers.start(contents, quantization, 1, cuda_graphs=False)
        with check(f"the engine in {quantization}"), group as make_engine:
            answers.answer(make_engine(), contents.prompt[: answers.SEGMENT], others=1)
    self_checks.run_for(checked_model(each, 1) for each in contents.plan.sanitized_formats)
