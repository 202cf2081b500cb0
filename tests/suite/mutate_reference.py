"""Mutation testing of steering/reference: changes one thing at a time, and prints each change that no test notices.

Each mutant runs in a forked process, against the pinned cases of the checks and test_reference_values.py.
"""

import ast
import importlib
import os
from pathlib import Path

import pytest
from catalogue_tools import all_checks

from steering import reference
from steering.checks.oracles.judges import JUDGES
from steering.ports import load_port

MODULES = [importlib.import_module(f"steering.reference.{name}") for name in ("subspace", "prism", "seka", "ccs")]
OPERATORS = {
    ast.Add: [ast.Sub], ast.Sub: [ast.Add], ast.Mult: [ast.Div, ast.Add], ast.Div: [ast.Mult], ast.MatMult: [ast.Mult],
    ast.Lt: [ast.LtE, ast.Gt], ast.Gt: [ast.GtE, ast.Lt], ast.GtE: [ast.Gt, ast.Lt],
    ast.Eq: [ast.NotEq], ast.Is: [ast.IsNot],
}  # fmt: skip
NAMES = [
    ("sum", "mean"), ("minimum", "maximum"), ("any", "all"), ("sqrt", "square"), ("softplus", "relu"),
    ("double", "float"), ("positive", "negative"), ("neutral", "positive"), ("self", "other"), ("gain_pos", "gain_neg"),
    ("omega_positive", "omega_negative"), ("omega_delta", "omega_positive"), ("shift_squares", "shift_norms"),
    ("released", "paper"), ("gamma", "delta_min"), ("float32", "float64"),
]  # fmt: skip
SWAPS = dict(NAMES) | {second: first for first, second in NAMES}


def variants(node):
    match node:
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            yield from (left, right, *(ast.BinOp(left, new(), right) for new in OPERATORS[type(op)]))
        case ast.Compare(left, [op], others):
            yield from (ast.Compare(left, [new()], others) for new in OPERATORS[type(op)])
        case ast.UnaryOp(_, operand) | ast.Attribute(operand, "mT") | ast.Call(ast.Attribute(operand), []):
            yield operand
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value)):
            yield from (ast.Constant(value + 1), ast.Constant(value - 1))
        case ast.Constant(str(value)) if value in SWAPS:
            yield ast.Constant(SWAPS[value])
        case ast.Attribute(value, name, ast.Load()) if name in SWAPS:
            yield ast.Attribute(value, SWAPS[name], ast.Load())
        case ast.Name(name, ast.Load()) if name in SWAPS:
            yield ast.Name(SWAPS[name], ast.Load())


def survives(module, tree, old, new):
    class Swap(ast.NodeTransformer):
        def visit(self, node):
            return new if node is old else self.generic_visit(node)

    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        for each in MODULES:
            source = (
                ast.fix_missing_locations(Swap().visit(tree)) if each is module else Path(each.__file__).read_text()
            )
            exec(compile(source, each.__file__, "exec"), vars(each))
        importlib.reload(reference)
        port = load_port()
        for check in sorted(all_checks(), key=lambda check: not check.group.startswith("seq")):
            if check.function is None or (check.function in JUDGES and check.group in ("sequence", "real")):
                assert not any(check.attempt(port, case).failure for case in check.pinned)
        tests = Path(__file__).with_name("test_reference_values.py")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os._exit(pytest.main([str(tests), "-x", "--disable-plugin-autoload", "--tb=no", "-p", "no:cacheprovider"]))
    except BaseException:
        os._exit(1)


if __name__ == "__main__":
    all_checks(), load_port()
    assert survives(MODULES[0], ast.parse(Path(MODULES[0].__file__).read_text()), None, None), "fails unchanged"
    mutants = survivors = 0
    for module in MODULES:
        tree = ast.parse(Path(module.__file__).read_text())
        for old, new in [(node, each) for node in ast.walk(tree) for each in variants(node)]:
            mutants += 1
            if survives(module, tree, old, new):
                survivors += 1
                print(f"{module.__name__}:{old.lineno}: {ast.unparse(old)} -> {ast.unparse(new)}", flush=True)
    print(f"{survivors} of {mutants} mutants survive")
