"""Where a request's media may come from, and by what name the server remembers them."""
