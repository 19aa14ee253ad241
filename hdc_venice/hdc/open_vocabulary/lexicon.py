"""English word lists for the parser. Nouns are in the form that `singularize_noun` returns."""


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _invert_groups(groups: dict[str, str]) -> dict[str, str]:
    """Map each of the comma-separated terms of a value to its key."""
    return {term: key for key, terms in groups.items() for term in terms.split(",")}


PERSON_CATEGORY = "person"
_COCO_CATEGORIES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,"
    "backpack,umbrella,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,"
    "baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,cup,fork,knife,spoon,bowl,"
    "banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,"
    "oven,toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)
PERSON_NOUNS = _split_words(
    "person man woman guy lady girl boy kid child baby dude player batter catcher umpire pitcher "
    "skier snowboarder surfer skater skateboarder rider adult bride groom chef mom dad soldier "
    "jockey cop officer male female gentleman toddler teenager gal blonde blond worker human "
    "pedestrian referee driver grandma grandpa mother father biker cyclist"
)
_CATEGORY_SYNONYMS = {
    "bicycle": "bike", "motorcycle": "motorbike,scooter", "airplane": "plane,jet,aeroplane",
    "car": "van,taxi,suv", "couch": "sofa", "tv": "television,monitor", "donut": "doughnut",
    "dining table": "table", "cell phone": "phone,cellphone", "refrigerator": "fridge",
    "cup": "mug", "wine glass": "glass", "suitcase": "luggage", "teddy bear": "teddy",
    "dog": "puppy", "cat": "kitten", "cow": "calf,bull", "sheep": "lamb", "horse": "pony",
    "hot dog": "hotdog", "pizza": "slice", "cake": "cupcake", "laptop": "computer",
    "tennis racket": "racket", "fire hydrant": "hydrant", "skis": "ski", "scissors": "scissor",
}  # fmt: skip
CATEGORY_BY_NOUN = (
    {name: name for name in _COCO_CATEGORIES.split(",")}
    | dict.fromkeys(PERSON_NOUNS, PERSON_CATEGORY)
    | _invert_groups(_CATEGORY_SYNONYMS)
)
GARMENT_NOUNS = _split_words(
    "shirt tshirt t-shirt tee top jacket coat sweater hoodie vest suit dress skirt pant jean short "
    "hat cap helmet jersey uniform apron scarf sunglass hair beard ponytail sleeve stripe blouse "
    "outfit clothe eyeglass sweatshirt"
)
PART_NOUNS = _split_words(
    "face head eye ear nose mouth tongue neck arm hand finger leg foot paw tail wing beak horn "
    "tusk mane wheel tire headlight windshield handle lid bumper handlebar"
)
GENERIC_NOUNS = _split_words("something place part object region area thing item where what")
ADJECTIVES = _split_words(
    "black white red green blue yellow orange pink purple brown gray grey tan beige gold silver "
    "dark bright striped plaid blurry bald tall old young empty full half partial and standing "
    "sitting number wooden"
)
PRONOUNS = _split_words("one ones thing object item piece part he she him it this that")
DETERMINERS = _split_words("the a an all every each his her their its my your these those")
INTENSIFIERS = _split_words("far very most away")
# The common verb forms that their suffix does not identify.
VERBS = _split_words(
    "stands sits holds looks wears eats lies lays swings bends waits rides plays walks runs leans "
    "hangs rests used held worn shown seen made"
)
ACTION_PARTICIPLES = _split_words(
    "holding sitting standing looking facing riding carrying eating playing walking lying laying "
    "leaning smiling showing running talking drinking reading throwing swinging touching using"
)
# Plural in form, but the name of one object.
PAIRED_NOUNS = _split_words("pants trousers jeans shorts glasses sunglasses scissors stairs skis")
# Directions that are nouns if they are the only content word, as in "the top".
DIRECTION_NOUNS = _split_words("top back background")
COMPOUNDS_WITH_OF = ("chest of drawers", "chests of drawers")
IRREGULAR_SINGULARS = {
    "people": "person", "men": "man", "women": "woman", "children": "child", "mice": "mouse",
    "knives": "knife", "shelves": "shelf", "leaves": "leaf", "feet": "foot", "teeth": "tooth",
    "buses": "bus", "glasses": "eyeglass", "hoodies": "hoodie", "cookies": "cookie", "lens": "lens",
}  # fmt: skip
RANK_BY_ORDINAL = {
    "first": 0, "1st": 0, "second": 1, "2nd": 1, "third": 2, "3rd": 2, "fourth": 3, "4th": 3,
    "fifth": 4, "5th": 4,
}  # fmt: skip
COUNT_BY_NUMERAL = {
    "both": 2, "two": 2, "three": 3, "four": 4, "five": 5, "2": 2, "3": 3, "4": 4, "5": 5,
}  # fmt: skip
DIRECTION_BY_WORD = _invert_groups(
    {
        "left": "left,leftmost",
        "right": "right,rightmost",
        "top": "top,topmost,upper,highest",
        "bottom": "bottom,bottommost,lower,lowest",
        "middle": "middle,center,centre,central",
        "front": "front,foreground,nearest,closest",
        "back": "back,rear,background,farthest,furthest",
        "large": "big,bigger,biggest,large,larger,largest",
        "small": "small,smaller,smallest,little",
    }
)
RELATION_BY_PREPOSITION = _invert_groups(
    {
        "part": "of",
        "near": "next to,beside,near,by,nearest to,closest to,on,in,inside,behind,in front of",
        "left": "left of,to the left of,on the left of",
        "right": "right of,to the right of,on the right of",
        "top": "above,over,on top of",
        "bottom": "below,under,beneath",
    }
)


def singularize_noun(word: str) -> str:
    if word in IRREGULAR_SINGULARS:
        return IRREGULAR_SINGULARS[word]
    if word.endswith("ies") and len(word) > len("ties"):
        return word.removesuffix("ies") + "y"
    if word.endswith(("sses", "xes", "ches", "shes")):
        return word.removesuffix("es")
    return word if word.endswith(("ss", "us")) else word.removesuffix("s")
