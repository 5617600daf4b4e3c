from docs import generate_operators


def test_the_page_is_current():
    assert generate_operators.PAGE.read_text() == generate_operators.render(), "run `make docs`"
