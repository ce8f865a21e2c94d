import multiprocessing

# Otherwise every AsyncVectorEnv worker imports torch and pandas again.
multiprocessing.set_forkserver_preload(["torch", "pandas", "pytest", "cptrl.envs.from_gymnasium"])
