"""Routes a frontend's sequences to workers, and hands them off from one worker to the next.

Start at router.py, which takes events and returns actions. policy/ chooses the workers, handoff.py
moves one sequence between them, and dispatcher.py connects the router to the event loop.
"""
