"""The engine. `loop` joins the host's side (scheduler, plan) to the device's (runner, step)."""
