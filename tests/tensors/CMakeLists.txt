fastmon_test(tensors_test
  SOURCES job_model_test.cpp tensor_inference_test.cpp weights_test.cpp
  LIBRARIES fastmon_format)
