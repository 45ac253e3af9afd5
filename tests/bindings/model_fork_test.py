"""A model in a process that forks, as a server does once it has warmed up."""


def test_a_child_runs_a_model_that_its_parent_is_running_on_several_threads(run):
    run(
        """
        import os, signal, threading, warnings
        import aliquot, numpy as np, onnx
        from onnx import helper, numpy_helper

        warnings.simplefilter("ignore")
        nodes = [
            helper.make_node("Conv", ["x", "w"], ["a"]),
            helper.make_node("Concat", ["a", "a"], ["y"], axis=1),
        ]
        x = helper.make_tensor_value_info("x", 1, [1, 3, "h", "w"])
        w = numpy_helper.from_array(np.ones((16, 3, 3, 3), "f4"), "w")
        graph = helper.make_graph(nodes, "g", [x], [helper.make_empty_tensor_value_info("y")], [w])
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), "m.onnx")
        model = aliquot.Model("m.onnx", threads=2)

        def is_right(width):
            return (model.run({"x": np.ones((1, 3, 64, width), "f4")})["y"] == 27).all()

        # New shapes keep it planning and generating code, under every lock that there is.
        def keep_busy():
            global width
            while not done:
                width = width % 200 + 3
                assert is_right(width)

        width, done = 3, False
        busy = threading.Thread(target=keep_busy, daemon=True)
        busy.start()
        for _ in range(20):
            assert is_right(64)
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if is_right(64) and is_right(width) and is_right(300) else 1)
            assert os.waitpid(child, 0)[1] == 0
        assert busy.is_alive()
        done = True
        busy.join()
        """,
        hooked=False,
        env={"OMP_WAIT_POLICY": "passive"},
    )
