"""Turns inline PTX into calls to device/ptx.h. Only the statement's text decides what runs."""

import re

_REGISTER = r"%\d+"
_SCALAR = rf"(?:{_REGISTER}|-?\d+|0x[0-9a-fA-F]+|0f[0-9a-fA-F]{{8}})"
_ADDRESS = rf"\[{_REGISTER}(?:\+\d+)?\]"


def _vector(length, element=_REGISTER):
    return r"\{" + ",".join([element] * length) + r"\}"


_MMA = ",".join([_vector(4), _vector(4), _vector(2), _vector(4, _SCALAR)])
_LDMATRIX = f"{_vector(4)},{_ADDRESS}"

# By opcode: the function, how many of the first operands it writes, and the operands' form without spaces.
INSTRUCTIONS = {
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32": ("mma_f16", 4, _MMA),
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32": ("mma_bf16", 4, _MMA),
    "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32": ("mma_tf32", 4, _MMA),
    "ldmatrix.sync.aligned.m8n8.x4.shared.b16": ("ldmatrix_x4", 4, _LDMATRIX),
    "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16": ("ldmatrix_x4_trans", 4, _LDMATRIX),
    "cp.async.cg.shared.global": ("cp_async", 0, f"{_ADDRESS},{_ADDRESS},16(?:,{_SCALAR})?"),
    "cp.async.commit_group": ("cp_async_commit_group", 0, ""),
    "cp.async.wait_group": ("cp_async_wait_group", 0, r"\d+"),
    "cvt.rn.f16x2.f32": ("cvt_f16x2", 1, f"{_REGISTER},{_SCALAR},{_SCALAR}"),
    "cvt.rn.bf16x2.f32": ("cvt_bf16x2", 1, f"{_REGISTER},{_SCALAR},{_SCALAR}"),
    "fma.rn.bf16x2": ("fma_bf16x2", 1, ",".join([_REGISTER] * 4)),
    "ex2.approx.ftz.f32": ("ex2_ftz", 1, f"{_REGISTER},{_SCALAR}"),
    "ld.global.cg.f32": ("ld_global", 1, f"{_REGISTER},{_ADDRESS}"),
}
_REGISTER_TYPES = {"r": "uint32_t", "f": "uint32_t", "l": "uint64_t"}

_START = re.compile(r"(?<!#define )\b(?:asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(")
_STRING = r'"(?:[^"\\]|\\.)*"'
_TOKEN = re.compile(rf"{_STRING}|.", re.DOTALL)


def translate_asm(source):
    """Replaces each `asm` statement. Raises ValueError for one that is not modelled."""
    pieces, position = [], 0
    while start := _START.search(source, position):
        sections, end = _sections(source, start.end())
        pieces += [source[position : start.start()], _statement(*sections[:3])]
        position = end
    return "".join([*pieces, source[position:]])


def _sections(source, position):
    """The template, outputs, inputs and clobbers, each as a list of its items, and where the statement ends."""
    sections, depth = [[""]], 0
    for token in _TOKEN.finditer(source, position):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth < 0:
            return [[item.strip() for item in section if item.strip()] for section in sections], token.end()
        if depth == 0 and token[0] == ":":
            sections.append([""])
        elif depth == 0 and token[0] == ",":
            sections[-1].append("")
        else:
            sections[-1][-1] += token[0]
    raise ValueError("an asm statement does not end")


def _instruction(template):
    """The function, the operands that it writes, and those that it reads."""
    text = "".join(literal[1:-1] for literal in re.findall(_STRING, template))
    text = re.sub(r"\\[nt]", " ", text).strip()
    opcode, *rest = text.removesuffix(";").split()
    if opcode not in INSTRUCTIONS:
        raise ValueError(f"the simulator does not know the PTX opcode {opcode!r}")
    function, written, form = INSTRUCTIONS[opcode]
    if not text.endswith(";") or not re.fullmatch(form, "".join(rest)):
        raise ValueError(f"the operands are not what {opcode} takes: {text!r}")
    operands = re.findall(r"[^,{}\[\]]+", "".join(rest))
    return function, operands[:written], operands[written:]


def _statement(template, outputs=(), inputs=()):
    function, written, read = _instruction(template[0])
    before, after = [], []
    for number, binding in enumerate([*outputs, *inputs]):
        is_output = number < len(outputs)
        parsed = re.fullmatch(r'"([=+]?)([rfl])"\s*(\(.*\))', binding, re.DOTALL)
        if not parsed or bool(parsed[1]) != is_output:
            raise ValueError(f"the simulator does not know the constraint in {binding}")
        access, kind, value = parsed.groups()
        if f"%{number}" in written and not is_output:
            raise ValueError(f"{function} writes {binding}, which is declared as an input")
        # An output that is not also an input starts as poison.
        bits = "-1" if access == "=" else f"cudasim::bit_cast<{_REGISTER_TYPES[kind]}>({value})"
        before.append(f"{_REGISTER_TYPES[kind]} ptx_{number} = {bits};")
        if is_output:
            after.append(f"cudasim::ptx::assign({value}, ptx_{number});")
    arguments = ", ".join(re.sub("^0f", "0x", operand).replace("%", "ptx_") for operand in [*written, *read])
    return " ".join(["do {", *before, f"cudasim::ptx::{function}({arguments});", *after, "} while (false)"])
