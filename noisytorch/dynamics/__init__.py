"""Networks of noisy bistable elements: simulation, theory, learning and their CMOS circuit."""

from noisytorch.dynamics.circuits.chip_yield import Mismatch, Yield, mismatch_yield
from noisytorch.dynamics.circuits.cmos import CMOSTanhParams
from noisytorch.dynamics.circuits.transistors import Transistors
from noisytorch.dynamics.gate_learning import Cell, LearnedGate, learn_gate
from noisytorch.dynamics.gates.answers import answer_time, reliability, truth_table
from noisytorch.dynamics.gates.results import Reliability, TruthTable
from noisytorch.dynamics.gates.tables import static_xor
from noisytorch.dynamics.layer import BistableLayer
from noisytorch.dynamics.network import BistableNetwork
from noisytorch.dynamics.ports import Ports
from noisytorch.dynamics.simulation.periodic_drive import Response
from noisytorch.dynamics.simulation.statistics import Statistics
from noisytorch.dynamics.theory.element import Element
from noisytorch.dynamics.theory.fixed_points import FixedPoints, fixed_points
from noisytorch.dynamics.theory.jump.jump_model import JumpModel, Stationary
from noisytorch.dynamics.theory.mean_field import MeanField

__all__ = [
    "BistableLayer",
    "BistableNetwork",
    "CMOSTanhParams",
    "Cell",
    "Element",
    "FixedPoints",
    "JumpModel",
    "LearnedGate",
    "MeanField",
    "Mismatch",
    "Ports",
    "Reliability",
    "Response",
    "Stationary",
    "Statistics",
    "Transistors",
    "TruthTable",
    "Yield",
    "answer_time",
    "fixed_points",
    "learn_gate",
    "mismatch_yield",
    "reliability",
    "static_xor",
    "truth_table",
]
