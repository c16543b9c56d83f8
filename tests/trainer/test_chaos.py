from chaos import survives


def test_after_20_faults_the_weights_are_those_of_an_unbroken_run():
    survives(20, seed=0, packed=True)
