# Lets the worker that holds a run take its next step at once, without a trip through the queue.
system.enableActivityEagerExecution:
  - value: true
