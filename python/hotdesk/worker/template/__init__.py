"""The template: a process that preloads libraries and forks replicas."""
