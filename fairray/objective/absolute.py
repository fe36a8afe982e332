from fairray.objective import pot
from fairray.objective.problem import Problem, Solution


def solve(problem: Problem, epsilon: float, debiased: bool) -> Solution:
    return pot.solve(problem, epsilon, "absolute", debiased)
