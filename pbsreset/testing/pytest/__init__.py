"""The pytest plugin. pytest loads `plugin`, which loads the rest once a run needs it."""
