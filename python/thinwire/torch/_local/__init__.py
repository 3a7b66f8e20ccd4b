"""Local steps: ranks train on their own, and exchange how far their parameters have moved.

``LocalSteps`` runs the rounds, on the machinery of ``thinwire.torch._swarm``. It has two
subclasses: ``DiLoCo``, whose settings the user gives, and ``PlannedSteps``, which ``compress``
drives. Every rank keeps a *shared* copy of the parameters, which has the same bits on all of them.
A round sends one *fragment* of the model, as an ``Update`` for each of its ``Slice`` objects.

``Planner`` switches a model between averaging gradients and local steps. ``Chooser`` fits the
rounds to a link, and ``Replanner`` chooses again as the link changes. ``StepScale`` makes a local
step as long as the step that DDP would have taken.
"""
