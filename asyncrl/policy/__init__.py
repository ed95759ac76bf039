"""Acting with a model: on published weights during a run, or from a checkpoint after it."""
