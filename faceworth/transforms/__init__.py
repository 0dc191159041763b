"""The stages of the labelling graph, which docs/development.md draws. Only descriptors pass between them."""

from faceworth.transforms.augment import AugmentProbes
from faceworth.transforms.embed import EmbedFaces
from faceworth.transforms.gallery import GatherReferences
from faceworth.transforms.plan import PlanRun
from faceworth.transforms.read import ReadLabels
from faceworth.transforms.score import ScoreProbes
from faceworth.transforms.write import WriteLabels

__all__ = ["AugmentProbes", "EmbedFaces", "GatherReferences", "PlanRun", "ReadLabels", "ScoreProbes", "WriteLabels"]
