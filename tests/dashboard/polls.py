"""Waits on the page's own polling."""


def await_refresh(page):
    """Returns once the page shows what the server said after this call."""
    for _ in range(2):  # the second is asked for only once the first has been drawn
        page.wait_for_event("request", lambda sent: "/cluster/requests?" in sent.url)
