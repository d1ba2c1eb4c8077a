"""Passes over blocks of rows: plans, executors, progress and checkpoints. Nothing of coding."""

from dkcode.runtime.blocks import Blocks, OnWorkers, Prepare, same
from dkcode.runtime.budget import Budget, format_size, machine_memory, usable
from dkcode.runtime.cluster import active_executor
from dkcode.runtime.drawing import draw_sample, shuffled, uniform_numbers
from dkcode.runtime.executor import Kept
from dkcode.runtime.graphs import MAX_TASKS, Calls, Work
from dkcode.runtime.plan import BudgetError, Demand, Plan, even_edges, make_plan, require_room
from dkcode.runtime.run import Clock, Entry, Journal, Observer, Run, ignore
from dkcode.runtime.sample import Drawn, Origin, Sample, Weighted
from dkcode.runtime.tasks import BlockJob
from dkcode.runtime.tree import Several
