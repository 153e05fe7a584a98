"""The words that count as a mention of a COCO category, as defined for CHAIR (Rohrbach et al., EMNLP 2018)."""

# Spaces separate the entries, and an underscore joins the words of one. Each category's own name also counts.
SYNONYMS = {
    "person": (
        "girl boy man woman kid child chef baker people adult rider baby worker passenger sister biker policeman cop "
        "officer lady cowboy bride groom male female guy traveler mother father gentleman pitcher player skier "
        "snowboarder skater skateboarder foreigner caller offender coworker trespasser patient politician soldier "
        "grandchild serviceman walker drinker doctor bicyclist thief buyer teenager student camper driver solider "
        "hunter shopper villager"
    ),
    "bicycle": "bike unicycle minibike trike",
    "car": "automobile van minivan sedan suv hatchback cab jeep coupe taxicab limo taxi",
    "motorcycle": "scooter motor_bike motor_cycle motorbike moped",
    "airplane": "jetliner plane air_plane monoplane aircraft jet airbus biplane seaplane",
    "bus": "minibus trolley",
    "train": "locomotive tramway caboose",
    "truck": "pickup lorry hauler firetruck",
    "boat": (
        "ship liner sailboat motorboat dinghy powerboat speedboat canoe skiff yacht kayak catamaran pontoon houseboat "
        "vessel rowboat trawler ferryboat watercraft tugboat schooner barge ferry sailboard paddleboat lifeboat "
        "freighter steamboat riverboat battleship steamship"
    ),
    "traffic light": "street_light traffic_signal stop_light streetlight stoplight",
    "fire hydrant": "hydrant",
    "bench": "pew",
    "bird": (
        "ostrich owl seagull goose duck parakeet falcon robin pelican waterfowl heron hummingbird mallard finch "
        "pigeon sparrow seabird osprey blackbird fowl shorebird woodpecker egret chickadee quail bluebird kingfisher "
        "buzzard willet gull swan bluejay flamingo cormorant parrot loon gosling waterbird pheasant rooster sandpiper "
        "crow raven turkey oriole cowbird warbler magpie peacock cockatiel lorikeet puffin vulture condor macaw "
        "peafowl cockatoo songbird"
    ),
    "cat": "kitten feline tabby",
    "dog": (
        "puppy beagle pup chihuahua schnauzer dachshund rottweiler canine pitbull collie pug terrier poodle labrador "
        "doggie doberman mutt doggy spaniel bulldog sheepdog weimaraner corgi cocker greyhound retriever brindle "
        "hound whippet husky"
    ),
    "horse": "colt pony racehorse stallion equine mare foal palomino mustang clydesdale bronc bronco",
    "sheep": "lamb ram goat ewe",
    "cow": "cattle ox calf holstein heifer buffalo bull zebu bison",
    "bear": "panda",
    "backpack": "knapsack",
    "handbag": "wallet purse briefcase",
    "tie": "bow bow_tie",
    "suitcase": "suit_case luggage",
    "skis": "ski",
    "sports ball": "ball",
    "surfboard": "longboard skimboard shortboard wakeboard",
    "tennis racket": "racket",
    "knife": "pocketknife",
    "bowl": "container",
    "sandwich": "burger sub cheeseburger hamburger",
    "donut": "doughnut bagel",
    "cake": "cheesecake cupcake shortcake coffeecake pancake",
    "chair": "seat stool",
    "couch": "sofa recliner futon loveseat settee chesterfield",
    "potted plant": "houseplant",
    "dining table": "table desk",
    "toilet": "urinal commode lavatory potty",
    "tv": "monitor televison television",
    "laptop": "computer notebook netbook lenovo macbook laptop_computer",
    "cell phone": "mobile_phone phone cellphone telephone smartphone iphone",
    "oven": "stovetop stove",
    "refrigerator": "fridge freezer",
    "teddy bear": "teddybear",
    "hair drier": "hairdryer",
}

_ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "animal", "cub")

# In these phrases, one word would otherwise count as another category.
PHRASE_MEANINGS = {
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMALS},
    **{f"passenger {vehicle}": vehicle for vehicle in ("jet", "train")},
    "toilet seat": "toilet",
}
