"""The CPU planner, which selects an algorithm and its tile sizes for each problem."""
