# Temporal's dynamic configuration: what the embedded server also sets.

# For speed.
history.transferProcessorMaxPollRPS:
  - value: 1000
history.timerProcessorMaxTimeShift:
  - value: 100ms
system.enableActivityEagerExecution:
  - value: true

# Owners take turns. The second setting moves tasks that were waiting before the first was set.
matching.enableFairness:
  - value: true
matching.enableMigration:
  - value: true
