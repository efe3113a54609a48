"""Text of a known number of tokens."""

# After a space, each of these is one token in the vocabularies of common models.
WORDS = tuple(
    """
    the of and to in is it you he was for on are as his at be or one had by but not all we can an do how if up out so
    her him has two see way who its now day get may new man our any old few own use top end big far off set put run
    let car art air sea war law job cut red low buy pay win try sun box yes
    """.split()  # noqa: SIM905
)
