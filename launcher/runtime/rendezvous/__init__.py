"""How the nodes of a job find each other, and find each other again. One leads, as node 0, and the others follow.

    follower                           leader
                            <->        each proves that it holds the job's key
                             <-        welcome: the ranks, threads and device that the run has stored
    hello: who I am          ->        refuses it with `exit`, or gives it a number
                             <-        setup: the config
    ready: what I see        ->        compares that with what it sees itself
                             <-        spares: get processes ready
    warm: they are           ->
                             <-        start, tell, inspect and end, for each attempt that the node is part of
    its ranks' reports       ->
                             <-        exit: the outcome, or the error

`master` finds the leader, which `--master` names or etcd elects. Paddle's store carries the ranks' own traffic. It
cannot serve here, as it lives and dies with rank 0.
"""
