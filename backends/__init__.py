"""The built-in backends. Each is an ordinary plugin of the `dispatch.backends` entry-point group."""
