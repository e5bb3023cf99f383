"""The terms that names are chosen from. Each is embedded as written, with no prompt template."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


def _split_terms(text: str) -> tuple[str, ...]:
    return tuple(" ".join(term.split()) for term in text.split(","))


CUSTOM_FAMILY = "custom"
CONTEXT_TERMS = {
    "style": _split_terms(
        """a photograph, a colour snapshot, a professional photo, a black and white photo, an old photo,
        a painting, an oil painting, a watercolour painting, a pastel artwork, digital art, a cartoon,
        clip art, a comic, a colourful illustration, a line drawing, a pencil sketch, a doodle, an engraving,
        a silhouette, a 3D render, a video game screenshot, a sculpture, a toy, embroidery, a tattoo,
        graffiti, a poster, a logo, a diagram, a scanned document, a screenshot, a product photo,
        security camera footage, an aerial photo, a thermal image, an X-ray, a microscope image"""
    ),
    "setting": _split_terms(
        """indoors, outdoors, in the snow, on grass, in a forest, in a bamboo forest, in a field, in a garden,
        in the desert, on a beach, on the ocean, on a lake, underwater, in the mountains, on rocks,
        on bare soil, in the sky, on a city street, on a highway, in a car park, on a farm, behind a fence,
        in a cage, in a living room, in a bedroom, in a kitchen, in an office, in a shop, in a restaurant,
        in a factory, in a hospital, in a stadium, on a stage, inside a vehicle, in a crowd, on a table,
        on a carpet, against a wall, held in a hand, on a white background, on a black background"""
    ),
    "lighting": _split_terms(
        """in daylight, at night, at sunset, in bright sunlight, under an overcast sky, in the shade, in fog,
        in the rain, under artificial light, with camera flash, in studio lighting, in neon light, backlit,
        a dark underexposed image, an overexposed image, a blurry image, a sharp image, a grainy image,
        a pixelated image"""
    ),
}
"""By family. A context is no part of an object, so an object's colours and textures are not listed."""

CONTENT_TERMS = _split_terms(
    """red, orange, yellow, green, blue, purple, pink, brown, black, white, grey,
    stripes, spots, a grid, a checked pattern, curved lines, circles, black outlines, brush strokes,
    fur, feathers, scales, skin, hair, wood, metal, glass, plastic, fabric, paper, stone, bricks, concrete,
    rust, a crack, a scratch, a stain, a shadow, a reflection, smoke, fire, water, ice, sand, clouds,
    grass, leaves, branches, trees, stems, petals, a flower centre, flower buds, seeds, a bouquet,
    a field of flowers, fruit, vegetables, food, a drink,
    a face, eyes, a nose, a mouth, teeth, ears, a hand, legs, feet, a person, a child, a group of people,
    an animal's head, a snout, paws, hooves, a tail, a mane, horns, tusks, a trunk, a beak, wings, fins,
    a dog, a cat, a horse, cattle, a bird, a fish, an insect,
    clothing, a hat, glasses, a face mask, shoes, jewellery, a collar, a saddle, a rope,
    a car, a truck, a bicycle, a boat, an aircraft, a train, wheels, a road, a road sign,
    a building, a roof, a window, a door, a fence, furniture, a vase, a bottle, a plate, a box, a ball,
    a screen, a keyboard, cables, a circuit board, a tool, a machine, a musical instrument, a medical device,
    text, handwriting, numbers, a caption, a watermark, a barcode, a label, a ruler, an arrow,
    a picture frame"""
)


@dataclass(frozen=True)
class Vocabulary:
    terms: tuple[str, ...]
    """Distinct. They are the columns of a similarity matrix."""
    families: dict[str, np.ndarray]
    """The indices of each family of context terms."""

    def format_name(self, indices: Iterable[int], prefix: str = "") -> str:
        """Join the terms, without one that only repeats or narrows another: "an oil painting, a painting"."""
        terms: dict[frozenset[str], str] = {}
        for index in indices:
            terms.setdefault(frozenset(self.terms[index].lower().split()) - {"a", "an"}, self.terms[index])
        return ", ".join(
            prefix + term for words, term in terms.items() if not any(key < words for key in terms)
        )


def build_vocabulary(terms: Iterable[str] = (), contexts: Iterable[str] = ()) -> Vocabulary:
    """Return the built-in vocabulary, with `terms` and `contexts`. The latter form `CUSTOM_FAMILY`."""
    families = CONTEXT_TERMS | {CUSTOM_FAMILY: tuple(dict.fromkeys(contexts))}
    context_terms = [term for family in families.values() for term in family]
    indices = {
        term: index for index, term in enumerate(dict.fromkeys([*context_terms, *CONTENT_TERMS, *terms]))
    }
    return Vocabulary(
        tuple(indices),
        {name: np.array([indices[term] for term in family]) for name, family in families.items() if family},
    )
