"""Gives each env its own copy of a controller's state.

| state | with several envs |
|---|---|
| instance attributes | copied; locks, log files and ONNX sessions are shared |
| a function's closure and globals | copied for each env after the first, and never reset |
| an uncopyable object, such as a socket | a second env raises `SourceError`; pass a class |
| class attributes, a method's globals, variables of installed packages | shared |

A function that reads an env through a closure or a global is rebound to the env in which it acts. An object that holds
an env's state is refused in any other env. A private simulator is not rebound. Networks run in eval mode, and random
generators that the source holds follow the training seed.
"""
