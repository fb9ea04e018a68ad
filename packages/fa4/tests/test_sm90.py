from packages.fa4.tests.real_package import check_that_it_compiles, over_the_calls


@over_the_calls(("softcap", 128))
def test_it_compiles_what_we_accept(name, dim):
    check_that_it_compiles(90, name, dim)
