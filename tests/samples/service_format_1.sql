PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, key TEXT UNIQUE, digest TEXT NOT NULL,
    cases TEXT NOT NULL, state TEXT NOT NULL, strikes INTEGER NOT NULL DEFAULT 0,
    accepted REAL NOT NULL, ended REAL, results TEXT, log TEXT
);
INSERT INTO "jobs" VALUES(1,'1384f801df314eedbdc6594bd5fa7864','first','c905df41b46109ce95d314f2d70d354f','["default"]','done',0,1.79821881338132238386e+09,1.79821881338288760187e+09,'[{"problem": "reference", "solution": "candidate", "case": "default", "backend": "triton", "device": "cuda:0", "status": "pass", "reason": null, "message": null, "time_us": null, "reference_time_us": null, "speedup": 1.5, "speedup_low": null, "speedup_high": null, "verdict": null, "wall_us": null, "reference_wall_us": null, "gbps": null, "tflops": null, "ceiling_gbps": null, "ceiling_tflops": null, "ceiling_share": null, "bound": null, "peak_memory_mb": null, "reference_peak_memory_mb": null, "warning": null, "max_abs_error": null, "build_s": null, "build_path": null, "judge_s": null, "own_share": null, "own_kernels": null, "problem_flaw": null, "protocol": null, "lenient": null, "lenient_time_us": null, "lenient_speedup": null, "phase": null, "line": null, "role": "candidate", "device_name": null, "versions": null, "method": null, "file": null, "source_hash": null, "problem_hash": null, "log": null, "format_version": 1, "scored": true}]','a log');
INSERT INTO "jobs" VALUES(2,'42de35b6dfdf4655ac140b17aac2a0f7','second','c905df41b46109ce95d314f2d70d354f','["default"]','running',0,1.79821881338146352764e+09,NULL,NULL,NULL);
CREATE TABLE tasks (number INTEGER PRIMARY KEY, task TEXT NOT NULL);
INSERT INTO "tasks" VALUES(2,'{"candidate": "class ModelNew", "problem_yaml": "seed: 1", "reference": "class Model", "settings": {"trials": 2}}');
CREATE INDEX by_state ON jobs (state, number);
CREATE INDEX by_end ON jobs (ended);
COMMIT;
