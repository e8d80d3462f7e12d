"""What each contender does in a round. Each function prepares, untimed, and then yields measures for ever."""
