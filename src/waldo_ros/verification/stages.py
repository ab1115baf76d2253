"""The cascade tables of a search: cheap stages for many hypotheses, and expensive ones for few."""

from waldo_ros.kernels.nms import Suppression
from waldo_ros.kernels.refine import RefinementStep
from waldo_ros.objects.ambiguous_rotations import MAX_AMBIGUOUS_ROTATIONS
from waldo_ros.verification.cascade import REJECT_LOGIT, CascadeStage, Expansion, Scoring

# NMS distances, in diameters.
COARSE_DISTANCE, FINE_DISTANCE = 0.08, 0.04
_PROMISING_LOGIT = -3.0
_MAX_COMPETITORS = 8  # at one location
_MAX_UNREFINED = 256

COARSE_SCHEDULE = tuple(RefinementStep(gate, 72, 36, depth_edge_weight=0.1, wide=True) for gate in (2.5, 2.0, 1.5))
MEDIUM_SCHEDULE = tuple(
    RefinementStep(gate, count, count // 4, depth_edge_weight=0.1, texture_weight=20.0, wide=count == 96)
    for gate, count in ((1.5, 96), (1.5, 96), (1.0, 96), (1.0, 192), (1.0, 192))
)
_ROTATION_SCHEDULE = COARSE_SCHEDULE[1:] + MEDIUM_SCHEDULE  # an ambiguous rotation starts near the surface
FINE_STEP = RefinementStep(
    1.3, 500, 160, depth_edge_weight=0.05, color_edge_weight=0.3, texture_weight=20.0, region_weight=0.3
)
FINAL_STEP = FINE_STEP._replace(gate=1.0, point_count=1000, blurred=False)
_HOLE_EDGE_WEIGHT = 0.15
_HOLE_COARSE_SCHEDULE = tuple(RefinementStep(gate, 16, 32, depth_edge_weight=0.2, wide=True) for gate in (2.5, 1.5))
_HOLE_MEDIUM_SCHEDULE = tuple(
    RefinementStep(
        gate, 128, 48, depth_edge_weight=_HOLE_EDGE_WEIGHT, texture_weight=20.0, region_weight=0.2, wide=True
    )
    for gate in (2.0, 1.5, 1.5, 1.0)
)
_SCREENING, _FINAL = Scoring("screening"), Scoring("final", texture=True)


def build_search_stages(count: int) -> list[CascadeStage]:
    """Return the stages that refine `count` hypotheses of each object in full. With 0, hypotheses are only scored."""
    capacity = get_candidate_capacity(count)
    if not count:
        return [
            CascadeStage(suppression=Suppression(0.0, capacity)),
            CascadeStage(render_views=True, scoring=_FINAL, suppression=Suppression(FINE_DISTANCE, capacity)),
        ]
    leaders = Suppression(0.0, count // 2 + 1, _PROMISING_LOGIT, min_count=2, max_per_location=1)
    rotations = Expansion("ambiguous_rotations", leaders, (count // 2 + 1) * MAX_AMBIGUOUS_ROTATIONS)
    shortlist = Suppression(COARSE_DISTANCE, count, REJECT_LOGIT, count // 3 + 1, _MAX_COMPETITORS)
    near_symmetries = Expansion("near_symmetries", leaders._replace(max_count=count, min_count=0), 8 * count)
    fine, final = _build_fine_stages(count)
    return [
        *_build_screening_stages(6 * count),
        # Shape alone cannot tell the orientation of a carton or a can, so each is tried.
        CascadeStage(
            rotations,
            schedule=_ROTATION_SCHEDULE,
            scoring=_SCREENING,
            merge=True,
            suppression=shortlist,
        ),
        fine,
        final,
        # A little texture distinguishes the sides of a nearly symmetric object, but only if both are fully refined.
        CascadeStage(near_symmetries, schedule=MEDIUM_SCHEDULE, suppression=Suppression(FINE_DISTANCE / 2, count)),
        fine,
        final._replace(merge=True, suppression=Suppression(FINE_DISTANCE, capacity)),
    ]


def build_hole_screening_stages(count: int) -> list[CascadeStage]:
    """Return the stages that precede `build_hole_stages(count)`."""
    suppression = Suppression(COARSE_DISTANCE, 2 * count, REJECT_LOGIT)
    return [CascadeStage(schedule=_HOLE_COARSE_SCHEDULE, scoring=Scoring("screening", 64, 32), suppression=suppression)]


def build_hole_stages(count: int) -> list[CascadeStage]:
    """Return the stages for objects that give no depth. Most holes are no object, so no unlikely pose is kept."""
    shortlist = Suppression(COARSE_DISTANCE, 4 * count, REJECT_LOGIT)
    leaders = Suppression(0.0, count // 2 + 1, _PROMISING_LOGIT - 1, max_per_location=2)
    rotations = Expansion("ambiguous_rotations", leaders, (count // 2 + 1) * MAX_AMBIGUOUS_ROTATIONS)
    finalists = Suppression(COARSE_DISTANCE, count, _PROMISING_LOGIT - 1, max_per_location=_MAX_COMPETITORS)
    near_symmetries = Expansion("near_symmetries", Suppression(0.0, count, _PROMISING_LOGIT), 8 * count)
    fine, final = (
        stage._replace(schedule=tuple(step._replace(depth_edge_weight=_HOLE_EDGE_WEIGHT) for step in stage.schedule))
        for stage in _build_fine_stages(count)
    )
    return [
        CascadeStage(schedule=_HOLE_MEDIUM_SCHEDULE, scoring=_SCREENING, suppression=shortlist),
        CascadeStage(rotations, schedule=_HOLE_MEDIUM_SCHEDULE, scoring=_SCREENING, merge=True, suppression=finalists),
        # A contour constrains the rotation out of the image plane only if it is rendered again as the pose changes.
        fine._replace(suppression=None),
        fine,
        final,
        CascadeStage(
            near_symmetries, schedule=_HOLE_MEDIUM_SCHEDULE, suppression=Suppression(FINE_DISTANCE / 2, count)
        ),
        fine,
        final._replace(merge=True, suppression=Suppression(FINE_DISTANCE, get_candidate_capacity(count))),
    ]


def get_candidate_capacity(count: int) -> int:
    """Return the capacity of the batch that `build_search_stages(count)` ends with."""
    return 2 * count or _MAX_UNREFINED


def _build_screening_stages(count: int) -> list[CascadeStage]:
    suppression = Suppression(COARSE_DISTANCE, count)
    return [
        CascadeStage(suppression=Suppression(COARSE_DISTANCE)),
        CascadeStage(schedule=COARSE_SCHEDULE, scoring=Scoring("screening", 64, 16), suppression=suppression),
        CascadeStage(schedule=MEDIUM_SCHEDULE, scoring=_SCREENING, suppression=suppression),
    ]


def _build_fine_stages(count: int) -> list[CascadeStage]:
    return [
        CascadeStage(render_views=True, schedule=(FINE_STEP,) * 3, suppression=Suppression(FINE_DISTANCE / 2, count)),
        CascadeStage(
            render_views=True, schedule=(FINAL_STEP,) * 4, scoring=_FINAL, suppression=Suppression(FINE_DISTANCE, count)
        ),
    ]


PRESCREEN_STAGES = _build_screening_stages(4)
ORIENTATION_CHECK_STAGES = [
    CascadeStage(suppression=Suppression(COARSE_DISTANCE)),
    CascadeStage(
        schedule=_ROTATION_SCHEDULE,
        scoring=_SCREENING,
        suppression=Suppression(COARSE_DISTANCE, 4, _PROMISING_LOGIT),
    ),
    *_build_fine_stages(4),
]
SCALE_CHECK_STAGES = [
    *_build_screening_stages(2),
    CascadeStage(suppression=Suppression(COARSE_DISTANCE, 1, _PROMISING_LOGIT)),
    CascadeStage(schedule=tuple(step._replace(free_scale=True) for step in MEDIUM_SCHEDULE)),
    *(
        stage._replace(schedule=tuple(step._replace(free_scale=True) for step in stage.schedule))
        for stage in _build_fine_stages(1)
    ),
]
