"""One package per task, behind the `Task` interface."""
