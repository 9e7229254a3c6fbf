"""The reference labels: a consensus of many clusterings, merged into nested levels."""

import numpy as np
from scipy import sparse, special
from scipy.cluster import hierarchy

from ..clustering import build_snn_graph, louvain
from ..data import Cells
from ..selectors.preprocessing import sample_balanced_rows
from ..utils.arrays import encode_one_hot, relabel_by_size
from ..utils.parallel import thread_map
from .embedding import Embeddings, compute_embeddings

NEIGHBOR_COUNT = 8
"""Small, so that a rare type can form its own cluster."""
RESOLUTIONS = (0.4, 1.0)
MAX_HAMMING_DISTANCE = 0.6
"""Two groups are linked unless this fraction of the clusterings separates their cells."""
MIN_CLUSTER_SIZE = 4
MAX_LANDMARKS = 2500
MIN_DISTINCTNESS = (0.35, 0.65, 1.2, 1.8)
"""For each level, the lower bound on the distinctness of every pair of clusters."""
MIN_ENTROPY_FRACTION = 0.7
"""Bound on coarser levels, without which data that lacks binary markers would merge into one cluster."""
MARKER_CANDIDATE_COUNT = 1500
MARKER_COUNT = 10
MARKER_OFFSET, CONNECTIVITY_OFFSET = 0.05, 0.02
"""Stabilize distinctness, the ratio of marker strength to connectivity, when either is near zero."""


def compute_reference_labels(cells: Cells, seed: int = 0) -> np.ndarray:
    """Compute the finest level of the consensus pseudo-labels.

    Parameters
    ----------
    cells
        The cells to cluster. Their labels are not read.
    seed
        Seed of the clusterings.

    Returns
    -------
    Labels of shape `(n_cells,)`, numbered from the largest cluster.
    """
    return compute_consensus_levels(cells, compute_embeddings(cells, seed), seed)[0]


def compute_consensus_levels(cells: Cells, embeddings: Embeddings, seed: int = 0) -> np.ndarray:
    """Compute nested pseudo-labels.

    Clusterings that resolve rare types also split large ones, so each level merges more clusters.

    Parameters
    ----------
    cells
        The cells to cluster. Their labels are not read.
    embeddings
        The result of `compute_embeddings` for `cells`.
    seed
        Seed of the clusterings.

    Returns
    -------
    Labels of shape `(n_levels, n_cells)`, finest level first.
    """

    def cluster_at_each_resolution(neighbors: np.ndarray) -> list[np.ndarray]:
        graph = build_snn_graph(np.ascontiguousarray(neighbors[:, :NEIGHBOR_COUNT]))
        return [louvain(graph, resolution, seed) for resolution in RESOLUTIONS]

    clusterings = np.concatenate(thread_map(cluster_at_each_resolution, embeddings.neighbors))
    labels = relabel_by_size(_compute_consensus(clusterings, seed)[_find_first_duplicates(cells.log)])
    marker_candidates = np.argsort(-embeddings.smoothness, kind="stable")[:MARKER_CANDIDATE_COUNT]
    detected = (cells.log[:, marker_candidates] > 0).astype(np.float32)
    adjacency = embeddings.build_adjacency(10)
    levels = [_merge_clusters(labels, detected, adjacency, MIN_DISTINCTNESS[0], 0)]
    min_entropy = MIN_ENTROPY_FRACTION * _compute_entropy(np.bincount(levels[0]))
    for min_distinctness in MIN_DISTINCTNESS[1:]:
        levels.append(_merge_clusters(levels[-1], detected, adjacency, min_distinctness, min_entropy))
    return np.array(levels)


def _find_first_duplicates(values: sparse.csr_array) -> np.ndarray:
    """For each row, the first identical row. Ties among neighbors would separate duplicates at random."""
    hashes = values @ np.random.default_rng(0).random(values.shape[1])
    _, first_rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return first_rows[inverse]


def _compute_consensus(clusterings: np.ndarray, seed: int) -> np.ndarray:
    """Average linkage on landmark cells. Other cells join the group that they most often cluster with."""
    indicators = sparse.hstack([encode_one_hot(labels) for labels in clusterings], format="csr")
    landmarks = sample_balanced_rows(clusterings[-1], MAX_LANDMARKS, seed)
    tree = hierarchy.linkage(clusterings.T[landmarks], "average", metric="hamming")
    groups = relabel_by_size(hierarchy.fcluster(tree, MAX_HAMMING_DISTANCE, "distance"))
    sizes = np.bincount(groups)
    group_count = max(np.sum(sizes >= MIN_CLUSTER_SIZE), 1)
    centroids = ((indicators[landmarks].T @ encode_one_hot(groups)).toarray() / sizes)[:, :group_count]
    labels = (indicators @ centroids).argmax(axis=1)
    labels[landmarks[groups < group_count]] = groups[groups < group_count]
    return labels


def _merge_clusters(
    labels: np.ndarray,
    detected: sparse.csr_array,
    adjacency: sparse.csr_array,
    min_distinctness: float,
    min_entropy: float,
) -> np.ndarray:
    """Merge the least distinct pair until all pairs reach `min_distinctness`, or `min_entropy` is reached."""
    indicators = encode_one_hot(labels)
    sizes, detections = np.bincount(labels), (indicators.T @ detected).toarray()
    edge_weights = (indicators.T @ adjacency @ indicators).toarray()
    strength = np.array([_compute_marker_strength(detections, sizes, index) for index in range(len(sizes))])
    while len(sizes) > 1:
        distinctness = (strength + MARKER_OFFSET) / (
            _compute_connectivity(edge_weights) + CONNECTIVITY_OFFSET
        )
        np.fill_diagonal(distinctness, np.inf)
        if distinctness.min() >= min_distinctness:
            break
        first, second = np.unravel_index(distinctness.argmin(), distinctness.shape)
        mapping = relabel_by_size(np.where(np.arange(len(sizes)) == second, first, np.arange(len(sizes))))
        merge = encode_one_hot(mapping).toarray()
        if _compute_entropy(sizes @ merge) < min_entropy:
            break
        labels, sizes = mapping[labels], sizes @ merge
        detections, edge_weights = merge.T @ detections, merge.T @ edge_weights @ merge
        # A merge changes only the pairs of the merged cluster.
        kept, merged = np.unique(mapping, return_index=True)[1], mapping[first]
        strength = strength[np.ix_(kept, kept)]
        strength[merged] = strength[:, merged] = _compute_marker_strength(detections, sizes, merged)
    return relabel_by_size(labels)


def _compute_entropy(sizes: np.ndarray) -> float:
    """Equals `scipy.stats.entropy`, whose import takes longer than all merges."""
    return float(special.entr(sizes / sizes.sum()).sum())


def _compute_marker_strength(detections: np.ndarray, sizes: np.ndarray, cluster: int) -> np.ndarray:
    """For `cluster` paired with each cluster, the mean score of the top markers of the side with weaker ones.

    A marker is detected over twice as often as in the other cluster, and as in all other cells. So neither
    a state that adds genes to a type, nor a response that many types share, counts as a type.
    """
    inside = (detections / sizes[:, None]).astype(np.float32)
    rest_sizes = np.maximum(sizes.sum() - sizes, 1)
    outside = ((detections.sum(axis=0) - detections) / rest_sizes[:, None]).astype(np.float32)
    scores = (
        inside[cluster] - 2 * np.maximum(inside, outside[cluster]),
        inside - 2 * np.maximum(inside[cluster], outside),
    )
    sampling_error = 0.7 * np.sqrt(1 / sizes[cluster] + 1 / sizes)
    top_scores = np.sort(scores, axis=2)[:, :, -MARKER_COUNT:]
    return np.maximum(top_scores - sampling_error[:, None], 0).mean(axis=2).min(axis=0)


def _compute_connectivity(edge_weights: np.ndarray) -> np.ndarray:
    """For each pair of clusters, the edge weight between them over the geometric mean of their degrees."""
    degrees = edge_weights.sum(axis=1)
    return (edge_weights + edge_weights.T) / (2 * np.sqrt(np.outer(degrees, degrees)))
