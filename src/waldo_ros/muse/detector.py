"""Mask proposals for a color image, with a score for each object."""

from typing import NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.progress import track

from waldo_ros.config import Config
from waldo_ros.errors import InputError
from waldo_ros.features.backbone import Backbone
from waldo_ros.geometry.arrays import Array
from waldo_ros.muse.embeddings import TemplateEmbeddings, embed_regions, embed_templates
from waldo_ros.muse.masks import Masks, Sam2
from waldo_ros.muse.prompts import GroundingDino, create_box_prompts, create_grid_prompts
from waldo_ros.muse.scores import compute_joint_scores, compute_view_scores, pool_view_scores
from waldo_ros.objects.cache import get_cache_path, read_record, write_record
from waldo_ros.objects.loading import Meshes


class Proposal(NamedTuple):
    pixels: Array  # flat indices
    scores: dict[str, float]  # by object, best first


class Muse:
    def __init__(self, meshes: Meshes, config: Config, device: torch.device) -> None:
        self._config = config
        self._box_detector = GroundingDino(config.box_model, device) if config.prompts == "grounding" else None
        self._sam = Sam2(config.mask_model, device)
        self._backbone = Backbone(config.embedding_model, device, "embedding_model")
        self.template_embeddings: dict[str, TemplateEmbeddings] = {}
        paths = {
            name: get_cache_path(config, *meshes[name][:2], f"muse {self._backbone.fingerprint}") for name in meshes
        }
        cached = {name: read_record(path, TemplateEmbeddings) for name, path in paths.items()}
        for name in track(meshes, "Embedding", console=Console(stderr=True), disable=all(cached.values())):
            self.template_embeddings[name] = cached[name] or embed_templates(meshes[name].mesh, self._backbone)
            if not cached[name]:
                write_record(paths[name], self.template_embeddings[name])

    def segment_image(self, rgb: Array, segments: Array | None) -> Masks:
        if self._box_detector:
            return self._sam(rgb, self._box_detector(rgb))
        if self._config.prompts != "depth":
            return self._sam(rgb, create_grid_prompts(self._config.grid_side))
        if segments is None:
            raise InputError("prompts from depth need a depth image: set prompts to grid or grounding")
        return self._sam(rgb, create_box_prompts(segments))

    def embed_masks(self, rgb: Array, masks: Masks) -> tuple[list[Array], Array, Array]:
        """Return the flat pixel indices, the embeddings and the prompt confidences of the nonempty `masks`."""
        regions = [np.flatnonzero(masks.compute_mask(k, rgb.shape)) for k in range(len(masks.logits))]
        nonempty = [k for k, region in enumerate(regions) if len(region)]
        embeddings = embed_regions(((rgb, regions[k]) for k in nonempty), self._backbone)
        return [regions[k] for k in nonempty], embeddings, masks.confidences[nonempty]

    def propose_regions(self, rgb: Array, masks: Masks, names: list[str]) -> list[Proposal]:
        """Score `masks` against the objects `names`, and return the proposals by descending score."""
        regions, embeddings, confidences = self.embed_masks(rgb, masks)
        templates = (self.template_embeddings[name] for name in names)
        absolute_scores = np.stack(
            [
                pool_view_scores(compute_view_scores(embeddings, view_embeddings), view_embeddings.directions)
                for view_embeddings in templates
            ],
            axis=1,
        )
        return rank_proposals(regions, compute_joint_scores(absolute_scores, confidences), names)


def rank_proposals(regions: list[Array], scores: Array, names: list[str]) -> list[Proposal]:
    return [
        Proposal(regions[k], {names[j]: float(scores[k, j]) for j in np.argsort(-scores[k])})
        for k in np.argsort(-scores.max(axis=1))
    ]
