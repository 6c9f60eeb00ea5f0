BEGIN TRANSACTION;
CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL);
INSERT INTO "alembic_version" VALUES('e43177bfe90b');
CREATE TABLE assignment (
	id VARCHAR(32) NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	duedate DATETIME, 
	course_id VARCHAR(128) NOT NULL, 
	PRIMARY KEY (id), 
	UNIQUE (name), 
	FOREIGN KEY(course_id) REFERENCES course (id)
);
INSERT INTO "assignment" VALUES('3d452da77772479dbaa31c42c5ff67cf','01_process_groups','2027-03-14 23:59:00.000000','ddplab');
CREATE TABLE base_cell (
	id VARCHAR(32) NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	notebook_id VARCHAR(32) NOT NULL, 
	type VARCHAR(50), 
	PRIMARY KEY (id), 
	UNIQUE (name, notebook_id, type), 
	FOREIGN KEY(notebook_id) REFERENCES notebook (id)
);
INSERT INTO "base_cell" VALUES('46fc3fdf9a8c4f3f8ef8fee50c3cea89','find_place_visible','2bca3e81e35b4002813977f5f6321e36','GradeCell');
INSERT INTO "base_cell" VALUES('a0aec4fe5f4b4b0a86bb25a739e058cf','find_place_hidden','2bca3e81e35b4002813977f5f6321e36','GradeCell');
INSERT INTO "base_cell" VALUES('6f9bcd48eb8f403198857844d86c0914','init_group_visible','2bca3e81e35b4002813977f5f6321e36','GradeCell');
INSERT INTO "base_cell" VALUES('3c720911bb944ed88727d8f8b4511749','init_group_hidden','2bca3e81e35b4002813977f5f6321e36','GradeCell');
INSERT INTO "base_cell" VALUES('462f80509b044a46849d2413bf8cabff','global_mean_visible','2bca3e81e35b4002813977f5f6321e36','GradeCell');
INSERT INTO "base_cell" VALUES('a11a7c312e2e4499950e4e24cdae44ce','global_mean_hidden','2bca3e81e35b4002813977f5f6321e36','GradeCell');
INSERT INTO "base_cell" VALUES('f16889b5a0344c4088fba99093deb884','share_seed_visible','2bca3e81e35b4002813977f5f6321e36','GradeCell');
INSERT INTO "base_cell" VALUES('5f9475721da94bbb9b8d713b20763001','share_seed_hidden','2bca3e81e35b4002813977f5f6321e36','GradeCell');
INSERT INTO "base_cell" VALUES('5c699d89f9e24ed4bb5beffbf28ec194','best_rank_visible','2bca3e81e35b4002813977f5f6321e36','GradeCell');
INSERT INTO "base_cell" VALUES('68aa04acedb64dbc80230df97508b608','best_rank_hidden','2bca3e81e35b4002813977f5f6321e36','GradeCell');
INSERT INTO "base_cell" VALUES('3a123461080649229d8b65f3c8f79222','standardize_visible','2bca3e81e35b4002813977f5f6321e36','GradeCell');
INSERT INTO "base_cell" VALUES('778ce1717d8a4439a26a86efce3009c5','standardize_hidden','2bca3e81e35b4002813977f5f6321e36','GradeCell');
INSERT INTO "base_cell" VALUES('3b7a2bb88e554e4d83f390f82ba5f4f0','q_local_rank_test','2bca3e81e35b4002813977f5f6321e36','GradeCell');
INSERT INTO "base_cell" VALUES('f979ff9e914f4c70b4b6361f0e5b1f17','q_swapped_order_test','2bca3e81e35b4002813977f5f6321e36','GradeCell');
INSERT INTO "base_cell" VALUES('c4aafb6b34464bbd961ceb7b27615eb2','find_place','2bca3e81e35b4002813977f5f6321e36','SolutionCell');
INSERT INTO "base_cell" VALUES('8d78587d9a404edc9d363fcb80b45a59','init_group','2bca3e81e35b4002813977f5f6321e36','SolutionCell');
INSERT INTO "base_cell" VALUES('6b0af7a1fe5e4e41a1467359cee1da85','global_mean','2bca3e81e35b4002813977f5f6321e36','SolutionCell');
INSERT INTO "base_cell" VALUES('c05e9fca507a4367a1b61ead85817d00','share_seed','2bca3e81e35b4002813977f5f6321e36','SolutionCell');
INSERT INTO "base_cell" VALUES('a4456fb3f0c54d76a235c95cfb5ebd0f','best_rank','2bca3e81e35b4002813977f5f6321e36','SolutionCell');
INSERT INTO "base_cell" VALUES('910f175870d04f309abd28028273a91c','standardize','2bca3e81e35b4002813977f5f6321e36','SolutionCell');
INSERT INTO "base_cell" VALUES('33246f50734e4e64a24d03596ad06d57','q_local_rank','2bca3e81e35b4002813977f5f6321e36','SolutionCell');
INSERT INTO "base_cell" VALUES('0115a7752a864b8380a61c9972d0a900','q_swapped_order','2bca3e81e35b4002813977f5f6321e36','SolutionCell');
CREATE TABLE comment (
	id VARCHAR(32) NOT NULL, 
	notebook_id VARCHAR(32), 
	cell_id VARCHAR(32), 
	auto_comment TEXT, 
	manual_comment TEXT, 
	PRIMARY KEY (id), 
	UNIQUE (cell_id, notebook_id), 
	FOREIGN KEY(notebook_id) REFERENCES submitted_notebook (id), 
	FOREIGN KEY(cell_id) REFERENCES base_cell (id)
);
INSERT INTO "comment" VALUES('b17e780b009145d6896b786c60cc830c','adb33587c10f49dcbd69e2325765ad31','c4aafb6b34464bbd961ceb7b27615eb2',NULL,NULL);
INSERT INTO "comment" VALUES('165065cf74aa4e83bf333b0b3a7284b7','adb33587c10f49dcbd69e2325765ad31','8d78587d9a404edc9d363fcb80b45a59',NULL,NULL);
INSERT INTO "comment" VALUES('9efb8ebca7024d929432ec052cfa946e','adb33587c10f49dcbd69e2325765ad31','6b0af7a1fe5e4e41a1467359cee1da85',NULL,NULL);
INSERT INTO "comment" VALUES('040c1a42fc39472cb41762f6d4a2a186','adb33587c10f49dcbd69e2325765ad31','c05e9fca507a4367a1b61ead85817d00',NULL,NULL);
INSERT INTO "comment" VALUES('d792d8b8cdc84cea8e712e5301581e4f','adb33587c10f49dcbd69e2325765ad31','a4456fb3f0c54d76a235c95cfb5ebd0f',NULL,NULL);
INSERT INTO "comment" VALUES('04db133d53674948ad033cbd36232dac','adb33587c10f49dcbd69e2325765ad31','910f175870d04f309abd28028273a91c',NULL,NULL);
INSERT INTO "comment" VALUES('b1d88d11b84e4a74aba5ec57517d12c6','adb33587c10f49dcbd69e2325765ad31','33246f50734e4e64a24d03596ad06d57',NULL,NULL);
INSERT INTO "comment" VALUES('3408447974344e90b26904059f58ffa2','adb33587c10f49dcbd69e2325765ad31','0115a7752a864b8380a61c9972d0a900',NULL,NULL);
INSERT INTO "comment" VALUES('823ddd3ab26a4194b34a96d43b5822cb','a882657019444e8ab437df316ff65ffa','c4aafb6b34464bbd961ceb7b27615eb2',NULL,NULL);
INSERT INTO "comment" VALUES('5cc74404b53a4d90bbfa0888be192774','a882657019444e8ab437df316ff65ffa','8d78587d9a404edc9d363fcb80b45a59','No response.',NULL);
INSERT INTO "comment" VALUES('2c8c6f77b4984561acf005c2f09bc409','a882657019444e8ab437df316ff65ffa','6b0af7a1fe5e4e41a1467359cee1da85',NULL,'Weigh each mean.');
INSERT INTO "comment" VALUES('a6865b5c2ded413a99f9db13a038845c','a882657019444e8ab437df316ff65ffa','c05e9fca507a4367a1b61ead85817d00','No response.',NULL);
INSERT INTO "comment" VALUES('dd3fc826e28c4008a13ebabf9447b42a','a882657019444e8ab437df316ff65ffa','a4456fb3f0c54d76a235c95cfb5ebd0f',NULL,NULL);
INSERT INTO "comment" VALUES('a082726e1def4f208a62eb479970f36c','a882657019444e8ab437df316ff65ffa','910f175870d04f309abd28028273a91c','No response.',NULL);
INSERT INTO "comment" VALUES('3138b414641a4124b7718a66560ae7de','a882657019444e8ab437df316ff65ffa','33246f50734e4e64a24d03596ad06d57',NULL,NULL);
INSERT INTO "comment" VALUES('911a3b4ded6945a9b9763cf2b2aca2c5','a882657019444e8ab437df316ff65ffa','0115a7752a864b8380a61c9972d0a900',NULL,NULL);
CREATE TABLE course (
	id VARCHAR(128) NOT NULL, 
	PRIMARY KEY (id), 
	UNIQUE (id)
);
INSERT INTO "course" VALUES('ddplab');
INSERT INTO "course" VALUES('default_course');
CREATE TABLE grade (
	id VARCHAR(32) NOT NULL, 
	notebook_id VARCHAR(32), 
	cell_id VARCHAR(32), 
	auto_score FLOAT, 
	manual_score FLOAT, 
	extra_credit FLOAT, 
	needs_manual_grade BOOLEAN NOT NULL, 
	PRIMARY KEY (id), 
	UNIQUE (cell_id, notebook_id), 
	FOREIGN KEY(notebook_id) REFERENCES submitted_notebook (id), 
	FOREIGN KEY(cell_id) REFERENCES base_cell (id)
);
INSERT INTO "grade" VALUES('c0efee46687a44c38bb6416bf6afc732','adb33587c10f49dcbd69e2325765ad31','46fc3fdf9a8c4f3f8ef8fee50c3cea89',1.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('bff92430b73a440f9bb09308dac4b270','adb33587c10f49dcbd69e2325765ad31','a0aec4fe5f4b4b0a86bb25a739e058cf',1.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('2e8111ade70b42e6bbf1459187c8c03b','adb33587c10f49dcbd69e2325765ad31','6f9bcd48eb8f403198857844d86c0914',1.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('d941c7c97f36446facd349e9881227e6','adb33587c10f49dcbd69e2325765ad31','3c720911bb944ed88727d8f8b4511749',1.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('f48c969f7f814d878bf87dd22a8ee372','adb33587c10f49dcbd69e2325765ad31','462f80509b044a46849d2413bf8cabff',2.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('97bfb842014b48a0b780eb03c96fc947','adb33587c10f49dcbd69e2325765ad31','a11a7c312e2e4499950e4e24cdae44ce',2.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('fadb35c41ae94aa3a76acd89844b9002','adb33587c10f49dcbd69e2325765ad31','f16889b5a0344c4088fba99093deb884',2.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('f1b8fae60e9f4d0aa73246a9d120931e','adb33587c10f49dcbd69e2325765ad31','5f9475721da94bbb9b8d713b20763001',1.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('68e34e3a7088406993fa11a3aa51d8b0','adb33587c10f49dcbd69e2325765ad31','5c699d89f9e24ed4bb5beffbf28ec194',2.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('9ecfca11a0074e17886866d2b2faf501','adb33587c10f49dcbd69e2325765ad31','68aa04acedb64dbc80230df97508b608',1.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('7fe7c631248b4e16b70de502cbfee243','adb33587c10f49dcbd69e2325765ad31','3a123461080649229d8b65f3c8f79222',3.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('0105f8c7a9e146619d2ec6e162e6ddbb','adb33587c10f49dcbd69e2325765ad31','778ce1717d8a4439a26a86efce3009c5',2.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('e3c917f8eb614e3082ce8a74d21d2d66','adb33587c10f49dcbd69e2325765ad31','3b7a2bb88e554e4d83f390f82ba5f4f0',1.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('1a7e9c155e23400da0d430c9be9ae511','adb33587c10f49dcbd69e2325765ad31','f979ff9e914f4c70b4b6361f0e5b1f17',2.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('8871971564344a5286c610ffacaa9342','a882657019444e8ab437df316ff65ffa','46fc3fdf9a8c4f3f8ef8fee50c3cea89',1.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('d2f5c580fd6a4cb0a1cb5e7abd32f819','a882657019444e8ab437df316ff65ffa','a0aec4fe5f4b4b0a86bb25a739e058cf',1.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('8220229548a6464f859a1cb8b1767e3c','a882657019444e8ab437df316ff65ffa','6f9bcd48eb8f403198857844d86c0914',0.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('fc26045a58dd4ea7bd8a8392a4e451db','a882657019444e8ab437df316ff65ffa','3c720911bb944ed88727d8f8b4511749',0.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('2e9270da85264cb186b253d823932b4f','a882657019444e8ab437df316ff65ffa','462f80509b044a46849d2413bf8cabff',0.0,0.5,NULL,0);
INSERT INTO "grade" VALUES('909c82594abc409a94ab79f8bf4d6163','a882657019444e8ab437df316ff65ffa','a11a7c312e2e4499950e4e24cdae44ce',0.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('644480eef22d450184592e670b527bd1','a882657019444e8ab437df316ff65ffa','f16889b5a0344c4088fba99093deb884',0.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('8e972af5ec5345cdbbdf1e6a717c5b75','a882657019444e8ab437df316ff65ffa','5f9475721da94bbb9b8d713b20763001',0.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('a8b88fe3f57a4987be6f52e7f16e2483','a882657019444e8ab437df316ff65ffa','5c699d89f9e24ed4bb5beffbf28ec194',2.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('f09ccd37de874d12a9923fc3e8faa4ce','a882657019444e8ab437df316ff65ffa','68aa04acedb64dbc80230df97508b608',0.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('dacdec8bcbd749cfa1e01904f38a55e5','a882657019444e8ab437df316ff65ffa','3a123461080649229d8b65f3c8f79222',0.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('16524f62ad904fc19c31591f01f55173','a882657019444e8ab437df316ff65ffa','778ce1717d8a4439a26a86efce3009c5',0.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('5dd59c501bba46aa97c23b2d955bc920','a882657019444e8ab437df316ff65ffa','3b7a2bb88e554e4d83f390f82ba5f4f0',1.0,NULL,NULL,0);
INSERT INTO "grade" VALUES('376b950653714cecb4aec7ede2e38940','a882657019444e8ab437df316ff65ffa','f979ff9e914f4c70b4b6361f0e5b1f17',0.0,NULL,NULL,0);
CREATE TABLE grade_cells (
	id VARCHAR(32) NOT NULL, 
	max_score FLOAT NOT NULL, 
	cell_type VARCHAR(8) NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(id) REFERENCES base_cell (id)
);
INSERT INTO "grade_cells" VALUES('46fc3fdf9a8c4f3f8ef8fee50c3cea89',1.0,'code');
INSERT INTO "grade_cells" VALUES('a0aec4fe5f4b4b0a86bb25a739e058cf',1.0,'code');
INSERT INTO "grade_cells" VALUES('6f9bcd48eb8f403198857844d86c0914',1.0,'code');
INSERT INTO "grade_cells" VALUES('3c720911bb944ed88727d8f8b4511749',1.0,'code');
INSERT INTO "grade_cells" VALUES('462f80509b044a46849d2413bf8cabff',2.0,'code');
INSERT INTO "grade_cells" VALUES('a11a7c312e2e4499950e4e24cdae44ce',2.0,'code');
INSERT INTO "grade_cells" VALUES('f16889b5a0344c4088fba99093deb884',2.0,'code');
INSERT INTO "grade_cells" VALUES('5f9475721da94bbb9b8d713b20763001',1.0,'code');
INSERT INTO "grade_cells" VALUES('5c699d89f9e24ed4bb5beffbf28ec194',2.0,'code');
INSERT INTO "grade_cells" VALUES('68aa04acedb64dbc80230df97508b608',1.0,'code');
INSERT INTO "grade_cells" VALUES('3a123461080649229d8b65f3c8f79222',3.0,'code');
INSERT INTO "grade_cells" VALUES('778ce1717d8a4439a26a86efce3009c5',2.0,'code');
INSERT INTO "grade_cells" VALUES('3b7a2bb88e554e4d83f390f82ba5f4f0',1.0,'code');
INSERT INTO "grade_cells" VALUES('f979ff9e914f4c70b4b6361f0e5b1f17',2.0,'code');
CREATE TABLE notebook (
	id VARCHAR(32) NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	assignment_id VARCHAR(32), 
	kernelspec VARCHAR(1024), 
	PRIMARY KEY (id), 
	UNIQUE (name, assignment_id), 
	FOREIGN KEY(assignment_id) REFERENCES assignment (id)
);
INSERT INTO "notebook" VALUES('2bca3e81e35b4002813977f5f6321e36','01_process_groups','3d452da77772479dbaa31c42c5ff67cf','{"display_name": "Python 3", "language": "python", "name": "python3"}');
CREATE TABLE solution_cells (
	id VARCHAR(32) NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(id) REFERENCES base_cell (id)
);
INSERT INTO "solution_cells" VALUES('c4aafb6b34464bbd961ceb7b27615eb2');
INSERT INTO "solution_cells" VALUES('8d78587d9a404edc9d363fcb80b45a59');
INSERT INTO "solution_cells" VALUES('6b0af7a1fe5e4e41a1467359cee1da85');
INSERT INTO "solution_cells" VALUES('c05e9fca507a4367a1b61ead85817d00');
INSERT INTO "solution_cells" VALUES('a4456fb3f0c54d76a235c95cfb5ebd0f');
INSERT INTO "solution_cells" VALUES('910f175870d04f309abd28028273a91c');
INSERT INTO "solution_cells" VALUES('33246f50734e4e64a24d03596ad06d57');
INSERT INTO "solution_cells" VALUES('0115a7752a864b8380a61c9972d0a900');
CREATE TABLE source_cell (
	id VARCHAR(32) NOT NULL, 
	name VARCHAR(128) NOT NULL, 
	cell_type VARCHAR(8) NOT NULL, 
	locked BOOLEAN NOT NULL, 
	source TEXT, 
	checksum VARCHAR(128), 
	notebook_id VARCHAR(32), 
	PRIMARY KEY (id), 
	UNIQUE (name, notebook_id), 
	FOREIGN KEY(notebook_id) REFERENCES notebook (id)
);
INSERT INTO "source_cell" VALUES('b745e7dbc8254640b293b3a326a09740','find_place','code',0,'def find_place():
    # YOUR CODE HERE
    raise NotImplementedError()','0cf1b7f7f3f9858fc100451f02b1739d','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('6e92e0ef6cd849688c1dd0362b156cdf','find_place_visible','code',1,'from ddpgrade import check

check("find_place", find_place)','21a01a4369e2333a08800656a6f78161','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('1dac4837303341879e1d2a1dc3da5eb4','find_place_hidden','code',1,'# At grading, this cell repeats the check on other sizes and values.
### BEGIN HIDDEN TESTS
from ddpgrade import check

check("find_place", find_place, seed=31, world_sizes=(4, 9))
### END HIDDEN TESTS','ec643e14af43d47e7c211dc1932a5cd5','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('bcb7f5fd9da4423984f1e8d55bbd7f13','init_group','code',0,'def init_group():
    # YOUR CODE HERE
    raise NotImplementedError()','bcaeaf870243bbe8bf7d5cbebd3835d4','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('65e27d2d70be473f918bb9856aa8676e','init_group_visible','code',1,'from ddpgrade import check

check("init_group", init_group)','32b9d2911b3e11bf6581b807bdba420d','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('a084dafc6e4347428e9d4b4264cdc1f2','init_group_hidden','code',1,'# At grading, this cell repeats the check on other sizes and values.
### BEGIN HIDDEN TESTS
from ddpgrade import check

check("init_group", init_group, seed=47, world_sizes=(1, 6))
### END HIDDEN TESTS','710a627a06ac42247156f0868b2ec938','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('8edf95f1a15241e285869457f16d3b51','global_mean','code',0,'def global_mean(values):
    # YOUR CODE HERE
    raise NotImplementedError()','0bce2a122f13ebd3d86ed35fbd0ee49e','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('7815d715cfe84166aed634304e271fe6','global_mean_visible','code',1,'from ddpgrade import check

check("global_mean", global_mean)','61fe4ae4dca207fa081a12f492ae8a6c','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('395670997f5e4afaab3e9661ff894800','global_mean_hidden','code',1,'# At grading, this cell repeats the check on other sizes and values.
### BEGIN HIDDEN TESTS
from ddpgrade import check

check("global_mean", global_mean, seed=91, world_sizes=(4, 5))
### END HIDDEN TESTS','a99ee899c3ed6476610cda73629e8497','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('398cddf828f8407f81eec4ad9c9dd275','share_seed','code',0,'def share_seed(seed, src):
    # YOUR CODE HERE
    raise NotImplementedError()','cc1f34e64dea26091a5619ff600d3288','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('5260b7618cdc400ba20edb682bde25fb','share_seed_visible','code',1,'from ddpgrade import check

check("share_seed", share_seed)','704205d4e175d29fe45fde37f8265c1c','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('1227d5620ac24a798d7e0e5b850973b8','share_seed_hidden','code',1,'# At grading, this cell repeats the check on other sizes and values.
### BEGIN HIDDEN TESTS
from ddpgrade import check

check("share_seed", share_seed, seed=58, world_sizes=(5,))
### END HIDDEN TESTS','d100d0677a610dfcb7614baa60e007b0','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('20b96af7f7da4ad895c4aa9e12d02a2e','best_rank','code',0,'def best_rank(score):
    # YOUR CODE HERE
    raise NotImplementedError()','53532e1609be1df48091fb71b6e66aaa','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('57fddde8c9e145ef949fc2067a81f73c','best_rank_visible','code',1,'from ddpgrade import check

check("best_rank", best_rank)','fd19c290860a2294e9a80606303f7eef','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('f1a9f80c1012497bae0ee7325ae6d157','best_rank_hidden','code',1,'# At grading, this cell repeats the check on other sizes and values.
### BEGIN HIDDEN TESTS
from ddpgrade import check

check("best_rank", best_rank, seed=73, world_sizes=(5,))
### END HIDDEN TESTS','3c6362103be40b37442cb79e91b3b58d','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('37d93d8167f84d73beea0b475e25fba6','standardize','code',0,'def standardize(rows):
    # YOUR CODE HERE
    raise NotImplementedError()','5e7dccc3af97e1337ab08488d6665a95','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('b8d23005f26e45e1b8c401658331bf3d','standardize_visible','code',1,'from ddpgrade import check

check("standardize", standardize)','cc8bdb1c786c69e1086d173a4836fdfe','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('3b049f1a7acf45faaca3f5e3a20218b5','standardize_hidden','code',1,'# At grading, this cell repeats the check on other sizes and values.
### BEGIN HIDDEN TESTS
from ddpgrade import check

check("standardize", standardize, seed=19, world_sizes=(4, 5))
### END HIDDEN TESTS','37d0a92aa61dbf520927686b11d0dcaa','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('1c3709467628440f809bda4bdf8a84cb','q_local_rank','code',0,'q_local_rank = None
# YOUR CODE HERE
raise NotImplementedError()','cec48199df87b0084f31f0e073201a57','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('c16206a5c48f41c3bb49f5ff406d6851','q_local_rank_test','code',1,'from ddpgrade import check_answer

check_answer("q_local_rank", q_local_rank, among=int)
### BEGIN HIDDEN TESTS
check_answer("q_local_rank", q_local_rank, key=1)
### END HIDDEN TESTS','8d60fbc2b6c5abc70856cc9d72fb6dce','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('8033b11d96da46549ac3bdac6919f7c2','q_swapped_order','code',0,'q_swapped_order = None
# YOUR CODE HERE
raise NotImplementedError()','5db5c101d81f8d156b92470ccec56329','2bca3e81e35b4002813977f5f6321e36');
INSERT INTO "source_cell" VALUES('117d7266845b47f3aac08ef0ba90338f','q_swapped_order_test','code',1,'from ddpgrade import check_answer

check_answer("q_swapped_order", q_swapped_order, among=("a", "b", "c", "d"))
### BEGIN HIDDEN TESTS
check_answer("q_swapped_order", q_swapped_order, key="d")
### END HIDDEN TESTS','42e188bdbefdb531ff5238241265b4cb','2bca3e81e35b4002813977f5f6321e36');
CREATE TABLE student (
	id VARCHAR(128) NOT NULL, 
	first_name VARCHAR(128), 
	last_name VARCHAR(128), 
	email VARCHAR(128), 
	lms_user_id VARCHAR(128), 
	PRIMARY KEY (id)
);
INSERT INTO "student" VALUES('ada','Ada','Lovelace','ada@example.org',NULL);
INSERT INTO "student" VALUES('ben','Ben','Müller','ben@example.org',NULL);
INSERT INTO "student" VALUES('cy','Cy','Young','cy@example.org',NULL);
INSERT INTO "student" VALUES('dee','Dee','Dee','dee@example.org',NULL);
CREATE TABLE submitted_assignment (
	id VARCHAR(32) NOT NULL, 
	assignment_id VARCHAR(32), 
	student_id VARCHAR(128), 
	timestamp DATETIME, 
	extension DATETIME, 
	PRIMARY KEY (id), 
	UNIQUE (assignment_id, student_id), 
	FOREIGN KEY(assignment_id) REFERENCES assignment (id), 
	FOREIGN KEY(student_id) REFERENCES student (id)
);
INSERT INTO "submitted_assignment" VALUES('05f217c1fc124301a3d2321cfa04ae55','3d452da77772479dbaa31c42c5ff67cf','ada','2027-03-15 08:00:00.000000',NULL);
INSERT INTO "submitted_assignment" VALUES('93bca3c9416549579b90367f15e529f2','3d452da77772479dbaa31c42c5ff67cf','ben',NULL,NULL);
CREATE TABLE submitted_notebook (
	id VARCHAR(32) NOT NULL, 
	assignment_id VARCHAR(32), 
	notebook_id VARCHAR(32), 
	flagged BOOLEAN, 
	late_submission_penalty FLOAT, 
	PRIMARY KEY (id), 
	UNIQUE (notebook_id, assignment_id), 
	FOREIGN KEY(assignment_id) REFERENCES submitted_assignment (id), 
	FOREIGN KEY(notebook_id) REFERENCES notebook (id)
);
INSERT INTO "submitted_notebook" VALUES('adb33587c10f49dcbd69e2325765ad31','05f217c1fc124301a3d2321cfa04ae55','2bca3e81e35b4002813977f5f6321e36',0,22.0);
INSERT INTO "submitted_notebook" VALUES('a882657019444e8ab437df316ff65ffa','93bca3c9416549579b90367f15e529f2','2bca3e81e35b4002813977f5f6321e36',0,NULL);
CREATE TABLE task_cells (
	id VARCHAR(32) NOT NULL, 
	max_score FLOAT NOT NULL, 
	cell_type VARCHAR(8) NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(id) REFERENCES base_cell (id)
);
COMMIT;
