-- Two processes whose correlation ids collide. A global id is (1 << 48) + (pid << 24) + tid.
PRAGMA page_size = 512;
CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
INSERT INTO StringIds VALUES
  (1, 'cudaLaunchKernel_v7000'), (2, 'ampere_bf16_s16816gemm_bf16_128x128_tn'), (3, 'ncclDevKernel_SendRecv(Args)'),
  (4, 'nccl:all_to_all, op_id = 2'), (5, 'cudaMemcpyAsync_v3020');
CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL
  (start, end, globalPid, deviceId, streamId, correlationId, demangledName, gridX, gridY, gridZ);
INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES
  (2000, 5000, (1 << 48) + (11 << 24), 0, 7, 1, 2, 4, 2, 1),
  (2100, 9000, (1 << 48) + (12 << 24), 1, 20, 1, 3, 1, 1, 1);
CREATE TABLE TARGET_INFO_GPU (id, name, computeMajor, computeMinor, smCount, totalMemory);
INSERT INTO TARGET_INFO_GPU VALUES
  (0, 'NVIDIA A100-SXM4-80GB', 8, 0, 108, 85000000000), (1, 'NVIDIA A100-SXM4-80GB', 8, 0, 108, 85000000000);
CREATE TABLE CUPTI_ACTIVITY_KIND_MEMCPY (start, end, globalPid, deviceId, streamId, correlationId, bytes, copyKind);
INSERT INTO CUPTI_ACTIVITY_KIND_MEMCPY VALUES (6000, 7000, (1 << 48) + (11 << 24), 0, 7, 2, 4096, 1);
CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES
  (1000, 1200, (1 << 48) + (11 << 24) + 11, 1, 1), (1600, 1700, (1 << 48) + (11 << 24) + 11, 2, 5),
  (1100, 1300, (1 << 48) + (12 << 24) + 12, 1, 1);
CREATE TABLE NVTX_EVENTS (start, end, globalTid, text, textId);
INSERT INTO NVTX_EVENTS VALUES
  (900, 1500, (1 << 48) + (11 << 24) + 11, 'aten::mm, seq = 1, op_id = 1, sizes = [[32, 64], [64, 128]], input_op_ids = [(0,0), (0,0)]', NULL),
  (900, 1500, (1 << 48) + (12 << 24) + 12, NULL, 4),
  (950, NULL, (1 << 48) + (12 << 24) + 12, 'a mark', NULL);
