"""Tables, figures and reports. They know a task type only through its metrics."""
