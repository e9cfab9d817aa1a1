"""The table behind the test_contract_*.py files: an entry here gets every check there."""

import pytest

from table import darknet, gauss_newton, lstm, pooling, trees

FAMILIES = {
    "gauss_newton": gauss_newton,
    "pooling": pooling,
    "lstm": lstm,
    "trees": trees,
    "darknet": darknet,
}
OPERATORS = [entry for family in FAMILIES.values() for entry in family.OPERATORS]
MODULES = [entry for family in FAMILIES.values() for entry in family.MODULES]


def operators_where(condition):
    return pytest.mark.parametrize("operator", list(filter(condition, OPERATORS)), ids=str)


def operators_promising(promise):
    return operators_where(lambda operator: promise not in operator.exempt)


every_operator = pytest.mark.parametrize("operator", OPERATORS, ids=str)
every_module = pytest.mark.parametrize("entry", MODULES, ids=str)
