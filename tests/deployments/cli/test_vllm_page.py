"""docs/vllm.md says what the code does."""

import re
from collections import Counter
from pathlib import Path

import yaml

from deployments.observability.metrics.families import application_families
from deployments.protocols.openai.requests import ChatRequest, CompletionRequest
from deployments.settings.llm_configs import own_settings
from deployments.settings.serve import ServeSettings
from deployments.settings.vllm.options import OPTIONS
from deployments.settings.vllm.table import ALIASES

PAGE = (Path(__file__).parents[3] / "docs" / "vllm.md").read_text()


def rows(heading):
    """For each row of the table under the heading, the code in each cell."""
    section = PAGE.partition(f"# {heading}\n")[2].partition("\n#")[0]
    table = [line.split("|")[1:] for line in section.splitlines() if line.startswith("| `")]
    assert table
    return [[re.findall(r"`(.+?)`", cell) for cell in row] for row in table]


def name_of(flag):
    return flag.split()[0].removeprefix("--").removeprefix("no-").replace("-", "_")


def test_the_first_command(launch):
    line = re.search(r"```sh\nshardserve serve(.*?)```", PAGE, re.DOTALL)[1]
    assert launch(line.replace("\\\n", "")).given["max_single_sequence_length"] == 8192


def test_every_alias_is_listed_with_the_settings_that_it_gives(launch):
    for (flag,), settings, *_ in rows("Aliases"):
        pairs = [each.split("=", 1) for each in settings]
        expected = ServeSettings(model="m", **{name: yaml.safe_load(value) for name, value in pairs})
        assert launch(f"m {flag}").given == expected.model_dump(mode="json", exclude_unset=True)
    listed = Counter(name_of(row[0][0]) for row in rows("Aliases"))
    assert listed == Counter({entry.rstrip("=+") for entry in ALIASES} - {"structured_outputs_config"})


def test_flags_that_are_not_needed(launch):
    for flag in (flag for row in rows("Not needed") for flag in row[0]):
        takes_value = name_of(flag) in OPTIONS and OPTIONS[name_of(flag)].arity != "switch"
        started = launch(f"m {flag} {'7' if takes_value else ''}")
        assert started.given == {"model": "m"} and started.lines[0].startswith(f"note: {flag}: not needed")


def test_flags_that_are_refused(launch):
    for flag in (flag for row in rows("Refused") for flag in row[0]):
        (line,) = launch(f"m {flag}").lines
        assert line.startswith(f"error: {flag.split()[0]}: ") and "no such flag" not in line


def test_the_serve_config():
    (application,) = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])["applications"]
    settings = ServeSettings(**own_settings(application["args"]))
    assert (settings.served_model_name, settings.shards, settings.replica_range) == ("qwen", 2, (0, 4))


def test_each_request_field_is_treated_as_the_page_says():
    def treatment(body, name):
        kinds = {"Supported": body.model_fields, "Refused": body.neutral, "Accepted": body.ignored}
        return next((kind for kind, names in kinds.items() if name in names), "Ignored")

    table = re.findall(r"^\| (`.*`) \| (Supported|Refused|Accepted|Ignored)\b", PAGE.partition("# Request f")[2], re.M)
    assert len(table) == len(rows("Request fields"))
    for names, said in table:
        for name in re.findall(r"\w+", names):
            found = {treatment(body, name) for body in (ChatRequest, CompletionRequest)}
            assert said == min(found, key=["Supported", "Refused", "Accepted", "Ignored"].index), name


def test_the_metrics_exist():
    ours = {family.name + ("_total" if family.type == "counter" else "") for family in application_families({})}
    assert {row[1][0] for row in rows("Metrics")} <= ours
