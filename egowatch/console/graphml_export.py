"""Export of evidence graphs as GraphML."""

import io
import re

from egowatch.console.evidence_graph import Attributes, EvidenceGraph

_INVALID_XML_PATTERN = re.compile(r"[\x00-\x1f\ufffe\uffff]")


def encode_graphml(evidence_graph: EvidenceGraph) -> bytes:
    import networkx as nx

    graph, buffer = nx.DiGraph(), io.BytesIO()
    graph.add_nodes_from(
        (_escape_control_characters(name), node) for name, node in evidence_graph.nodes.items()
    )
    graph.add_edges_from(
        (*map(_escape_control_characters, endpoints), _escape_values(edge))
        for endpoints, edge in evidence_graph.edges.items()
    )
    nx.write_graphml(graph, buffer, named_key_ids=True)
    return buffer.getvalue()


def _escape_values(attributes: Attributes) -> Attributes:
    return {
        name: _escape_control_characters(value) if isinstance(value, str) else value
        for name, value in attributes.items()
    }


def _escape_control_characters(name: str) -> str:
    """Replace control characters, which XML cannot represent, with backslash escapes."""
    return _INVALID_XML_PATTERN.sub(lambda match: ascii(match[0])[1:-1], name)
