"""Writes PEFT's answers with the adapters of tests/support/served_adapters.py."""

import tempfile
from pathlib import Path

import peft

from tests.reference.make_families import load
from tests.reference.make_reference import continue_greedily, write
from tests.support import served_adapters, tiny

if __name__ == "__main__":
    cases = []
    for name, (write_base, write_adapter) in served_adapters.CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            base = write_base(Path(folder, "base"))
            model = peft.PeftModel.from_pretrained(load(base, {}), write_adapter(Path(folder, "adapter"), base))
            case = continue_greedily(model, tiny.random_tokens(served_adapters.PROMPT_LENGTH), 6)
        cases.append({"name": name} | case | {"prompt": served_adapters.PROMPT_LENGTH})
    write("served-adapters.jsonl", {"peft": peft.__version__}, cases)
