"""Outside src/policy, the plan changes only through the functions of policy/planner/plan.h."""

import re

import pytest
from test_layering import SRC, c_files, code_of, module_of

DECLARED = r"struct (?:plan|plan_deployment|plan_replica|plan_call|footprint) \*(\w+)"
ITERATED = r"LIST_EACH \((\w+), [^,]+, struct plan_\w+, \w+\)|PLAN_EACH_REPLICA \((\w+),"
PLANNERS_OWN = (
    r"\b(?:plan_(?:enter|begin_drain|add_replica|begin_run|act|run_again)|footprint_observe\w*"
    r"|demand_(?:observe|spend|record_needed|on_finished)|efficiency_(?:observe|on_finished))\("
)


def writes_in(code):
    """Assignments through `plan`, `planned`, or a variable that points into the plan."""
    found = re.findall(PLANNERS_OWN, code)
    for function in code.split("\n}\n"):
        names = {"planned", *re.findall(DECLARED, function)}
        names |= {"".join(groups) for groups in re.findall(ITERATED, function)}
        field = rf"(?:\b(?:{'|'.join(names)})->|[.>]plan(?:\.|->))\w(?:[\w.]|->|\[[^]]*\])*"
        found += re.findall(rf"{field}\s*(?:\+\+|--|[-+*/|&^]?=(?!=))", function)
        found += re.findall(rf"(?:\+\+|--|backoff_record\(&)[\w.>-]*?{field}", function)
    return found


@pytest.mark.parametrize(
    "code",
    [
        "replica->planned->running = 1;",
        "++consumer->replica->planned->footprint.started;",
        "deployments->plan.gpus[i].total_bytes -= 1;",
        "struct plan_call *call = find(); call->unanswered++;",
        "PLAN_EACH_REPLICA (each, plan) each->may_reopen |= true;",
        "backoff_record(&deployment->planned->backoff, loss, now_ns);",
        "plan_enter(planned, PLAN_AWAKE, now_ns);",
    ],
)
def test_the_check_sees_a_write(code):
    assert writes_in(code)


def test_only_policy_writes_to_the_plan():
    assert not [
        f"{module_of(path)}: {write}"
        for path in c_files(SRC)
        if not module_of(path).startswith("policy/")
        for write in writes_in(code_of(path))
    ]
