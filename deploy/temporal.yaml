# Temporal's dynamic configuration: what the embedded server also sets, for speed.
history.transferProcessorMaxPollRPS:
  - value: 1000
history.timerProcessorMaxTimeShift:
  - value: 100ms
system.enableActivityEagerExecution:
  - value: true
